"""Which domain each image belongs to, from how it looks. Nothing here runs the model."""
