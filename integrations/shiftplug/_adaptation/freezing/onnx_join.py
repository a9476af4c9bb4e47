from contextlib import nullcontext
def stand_in(*a): return nullcontext()
joined=opset_of=None
