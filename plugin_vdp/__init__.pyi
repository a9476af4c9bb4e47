from ._plus.method import VDPPlus as VDPPlus
from ._published.method import VDP as VDP
