from ._few_labels.method import FewLabels as FewLabels
from ._plus.method import VDPPlus as VDPPlus
from ._published.method import VDP as VDP
