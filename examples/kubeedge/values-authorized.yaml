# For an EdgeCore with the feature gate requireAuthorization, whose MetaServer pods may use.
preset: kubeedge
apiServer: https://127.0.0.1:10550
flags:
  kubernetes-backend: 169.254.30.10:10550
