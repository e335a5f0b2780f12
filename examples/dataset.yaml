# First: kubectl create secret generic s3-read --from-literal=AWS_ACCESS_KEY_ID=… --from-literal=AWS_SECRET_ACCESS_KEY=…
apiVersion: storage.millrace.dev/v1alpha1
kind: Dataset
metadata:
  name: corpus
spec:
  source:
    s3:
      url: s3://training/corpus/
      endpoint: http://minio.storage.svc:9000
      secretName: s3-read
  # Stage it on every client node. A nodeSelector narrows that.
  warm: {}
