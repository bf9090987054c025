"""What a person teaches: recorded demonstrations, and a classifier fitted to their marks."""
