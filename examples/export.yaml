# Copies the claim "checkpoints" to S3 as plain objects every night. To do it now:
#   kubectl create job now --from=cronjob/export
apiVersion: batch/v1
kind: CronJob
metadata:
  name: export
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: OnFailure
          containers:
            - name: export
              image: REGISTRY/millrace:0.1.0
              command: [millrace, export, /checkpoints, "s3://checkpoints/exported/"]
              env:
                - name: AWS_ENDPOINT_URL
                  value: https://minio.storage.svc:9000
              envFrom:
                - secretRef: {name: s3-write}
              volumeMounts:
                - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
          volumes:
            - name: checkpoints
              persistentVolumeClaim: {claimName: checkpoints, readOnly: true}
