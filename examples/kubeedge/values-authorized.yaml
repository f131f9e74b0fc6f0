# For an EdgeCore with the feature gate requireAuthorization, whose MetaServer pods may use.
# Its certificate does not name the ClusterIP, so pods that verify it must dial 169.254.30.10:10550.
preset: kubeedge
apiServer: https://127.0.0.1:10550
flags:
  kubernetes-backend: 169.254.30.10:10550
