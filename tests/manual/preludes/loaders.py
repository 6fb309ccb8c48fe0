import numpy

import ebbtide

a = b = numpy.ones((512, 512))
queue = ebbtide.Queue()
