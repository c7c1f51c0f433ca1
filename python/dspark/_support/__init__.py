"""What the other packages all need: checks on arguments, optional dependencies, files and progress."""
