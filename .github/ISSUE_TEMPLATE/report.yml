name: A bug, or a run on real hardware
description: Tell us how it went, also if it went well.
body:
  - type: textarea
    id: happened
    attributes:
      label: What happened?
      description: The command that you typed, what you expected, and what you got.
    validations:
      required: true
  - type: textarea
    id: bundle
    attributes:
      label: The bundle
      description: >-
        Run `orchestrate report --bundle`, with the rollout's number if it is not the newest, and drop the zip file here.
        Secrets, user and host names and addresses are replaced in it. Issues are public, so look through it first.
        If no rollout began, paste the error and the output of `orchestrate --version`.
    validations:
      required: true
  - type: input
    id: hardware
    attributes:
      label: Hardware
      placeholder: Two DGX Sparks, cabled directly
