site_name: shiftplug
strict: true
use_directory_urls: false # so that site/index.html works as a plain file
exclude_docs: _site/

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from the internet
extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - tables

plugins:
  - search

nav:
  - index.md
  - Walkthroughs:
      - walkthroughs/camera.md
      - walkthroughs/webcam.md
      - walkthroughs/choose-a-method.md
      - walkthroughs/write-a-method.md
      - walkthroughs/condense-photographs.md
      - walkthroughs/condense-from-scratch.md
  - Adaptation:
      - adaptation/evaluate.md
      - adaptation/benchmark.md
      - adaptation/predict.md
      - adaptation/live.md
      - adaptation/pick.md
      - adaptation/freeze.md
      - adaptation/segmentation-detection.md
  - Methods:
      - methods/all-methods.md
      - methods/source.md
      - methods/filters.md
      - methods/norm.md
      - methods/tent.md
      - methods/pseudo-label.md
      - methods/eata.md
      - methods/rdumb.md
      - methods/sar.md
      - methods/deyo.md
      - methods/roid.md
      - methods/cotta.md
      - methods/rotta.md
      - methods/lame.md
      - methods/neo.md
      - methods/vptta.md
      - methods/dpcore.md
      - methods/foa.md
      - methods/vdp.md
      - methods/vdp-plus.md
      - methods/few-labels.md
  - Condensation:
      - condensation/condense.md
      - condensation/score.md
      - condensation/compare.md
  - Ways to condense:
      - providers/real-images.md
      - providers/dc.md
      - providers/dsa.md
      - providers/dm.md
      - providers/rded.md
      - providers/dc-fast.md
      - providers/dc-plus.md
      - providers/dc-pretrained.md
  - Results:
      - results/data-sets.md
      - results/adaptation.md
      - results/condensation.md
      - results/speed.md
  - Reference:
      - reference/models.md
      - reference/clip.md
      - reference/inputs.md
      - reference/classes.md
      - reference/commands.md
      - reference/python.md
      - reference/hosts.md
      - reference/plugins.md
      - reference/api.md
      - reference/formats.md
  - The project:
      - project/hardware.md
      - project/architecture.md
      - project/development.md
