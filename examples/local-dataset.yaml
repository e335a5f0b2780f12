# For `millrace dataset stage`, which can also read a folder of this machine.
apiVersion: storage.millrace.dev/v1alpha1
kind: Dataset
metadata:
  name: licenses
spec:
  source:
    directory:
      path: /usr/share/common-licenses
  exclude: ["GFDL*"]
