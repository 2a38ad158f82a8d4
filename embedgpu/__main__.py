"""`python -m embedgpu`."""

from embedgpu.cli.main import run

if __name__ == "__main__":
    run()
