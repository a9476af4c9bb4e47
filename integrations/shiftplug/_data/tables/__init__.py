"""Tables of labels, class lists and mask maps, as people save them."""
