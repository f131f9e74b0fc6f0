# For `kubectl -n kube-system patch configmap yurt-hub-cfg --patch-file`.
# Keep any names that the key has already, with commas between them.
data:
  forwardkubesvctraffic: nearside
