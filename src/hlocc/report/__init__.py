"""What people look at to see where a program's time and memory go: the profile, and the page of `hlocc explain`."""
