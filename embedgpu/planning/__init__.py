"""What a step draws and computes, and how many steps may run at once."""
