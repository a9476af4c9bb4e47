"""Reading images, labels, masks, boxes and video frames, whatever they are for."""
