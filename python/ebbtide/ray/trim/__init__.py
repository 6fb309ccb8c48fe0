"""`ebbtide ray trim`. It is one file, so that it can be copied to a cluster without ebbtide."""
