"""Infrastructure for the methods that fit a small model on fixed features."""
