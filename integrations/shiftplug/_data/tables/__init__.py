"""Tables of labels, as people save them."""
