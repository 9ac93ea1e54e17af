import numpy as np


def relative_error(ours, exact):
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)
