# A StatefulSet, since a state directory belongs to one server at a time.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ropeway
spec:
  serviceName: ropeway
  replicas: 1
  selector:
    matchLabels: {app: ropeway}
  template:
    metadata:
      labels: {app: ropeway}
    spec:
      # 5 s of preStop, 30 s of --exit-timeout-secs, and then time to save state.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ropeway
          image: ropeway  # Put here the name that you pushed it under.
          args:
            - serve
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --api-key-file=/etc/ropeway/keys
            - --state-dir=/var/lib/ropeway/state
          ports:
            - {name: http, containerPort: 8000}
          # Threads and the KV pool are sized to these limits.
          resources:
            limits: {cpu: "4", memory: 8Gi}
          # Liveness passes while models download and load, so no probe has to outwait that.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM turns new requests away, so it waits for the Service to stop sending them.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/ropeway}
            - {name: tmp, mountPath: /tmp}
            # With a subPath, a changed Secret would never reach the pod.
            - {name: keys, mountPath: /etc/ropeway, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: keys, secret: {secretName: ropeway-keys}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          # Up to 10 GiB of state and 20 GB of packed copies, and the downloads.
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: ropeway
spec:
  selector: {app: ropeway}
  ports:
    - {name: http, port: 8000, targetPort: http}
