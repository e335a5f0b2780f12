# Model weights from the Hugging Face Hub. `millrace dataset stage` takes this file too.
apiVersion: storage.millrace.dev/v1alpha1
kind: Dataset
metadata:
  name: minilm
spec:
  source:
    huggingFace:
      repo: sentence-transformers/all-MiniLM-L6-v2
      # A branch, a tag or a commit. Status shows the commit that was read.
      revision: main
  # The repository has the same weights in several formats.
  include: ["**/*.json", "*.txt", "*.safetensors"]
  warm: {}
