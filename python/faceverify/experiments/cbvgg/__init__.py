"""The CB-VGG paper's experiments."""
