# kubectl apply --server-side -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [install.yaml]
images:
  # Put your registry before the new name.
  - {name: a5-operator, newName: a5-operator}
