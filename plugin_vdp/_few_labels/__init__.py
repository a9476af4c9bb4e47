"""`few-labels`: a few labelled frames correct the last layer, and choose what stands in front of the model."""
