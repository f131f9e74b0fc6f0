# For `helm install --values`.
preset: kubeedge
flags:
  headless-ports: [default]
