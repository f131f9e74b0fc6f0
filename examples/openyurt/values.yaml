# For `helm install --values`.
preset: openyurt
