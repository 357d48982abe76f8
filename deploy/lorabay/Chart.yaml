apiVersion: v2
name: lorabay
description: Serves thousands of LoRA fine-tunes on one base model
version: 0.2.0
appVersion: 0.2.0
# The endpoint picker's probes use gRPC.
kubeVersion: ">=1.27.0-0"
