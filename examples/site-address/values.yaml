# For `helm install --values`. Keep the range out of the sites' DHCP pools.
flags:
  announce-ranges: [10.0.0.240/28, "fd00::f0/124"]
