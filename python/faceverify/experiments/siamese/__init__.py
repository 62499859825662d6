"""The Siamese paper's Tables I and II, with controls and this project's label-free methods."""
