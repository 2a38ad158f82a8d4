"""Settings, and what each objective, loss and train mode means."""
