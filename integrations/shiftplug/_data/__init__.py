"""Reading images and labels, whatever they are for."""
