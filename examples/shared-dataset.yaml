# Reads the Dataset "corpus" of the namespace "data", whose spec.shareWith must name this namespace.
apiVersion: storage.millrace.dev/v1alpha1
kind: Dataset
metadata:
  name: shared-corpus
spec:
  source:
    dataset:
      namespace: data
      name: corpus
  warm: {}
