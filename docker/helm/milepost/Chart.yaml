apiVersion: v2
name: milepost
description: A reverse proxy that sends each LLM request to the server that has already read it.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
