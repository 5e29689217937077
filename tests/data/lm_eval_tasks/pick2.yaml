include: pick.yaml
task: pick2
doc_to_text: "{{a}} plus {{b}} is"
