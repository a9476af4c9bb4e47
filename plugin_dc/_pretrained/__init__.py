"""`dc-pretrained`: gradient matching on a frozen, pretrained backbone."""
