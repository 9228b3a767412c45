# Four ranks as an Indexed Job. Each takes its rank from JOB_COMPLETION_INDEX.
#
#   kubectl create secret generic collectix --from-literal=token=$(openssl rand -hex 16)
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: collectix
spec:
  clusterIP: None # gives each pod a name
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0 # one new pod cannot join a running group
  template:
    spec:
      subdomain: collectix
      restartPolicy: Never
      containers:
        - name: rank
          image: your-image
          command: [your-program]
          env:
            - { name: WORLD_SIZE, value: "4" }
            - { name: MASTER_ADDR, value: train-0.collectix }
            - { name: MASTER_PORT, value: "29500" }
            - name: COLLECTIX_TOKEN
              valueFrom:
                secretKeyRef: { name: collectix, key: token }
