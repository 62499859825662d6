"""The small data set of `faceverify demo`: synthetic faces, or a sample of the user's images."""
