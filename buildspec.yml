# AWS CodeBuild: build the image, train in it, and push it only if that worked.
# The project needs privileged mode and the variable REPOSITORY_URI. docs/image.md has the rest.
version: 0.2

phases:
  pre_build:
    on-failure: ABORT
    commands:
      # A source that arrives as a zip file has lost its modes.
      - chmod +x container/*.sh
      - container/release.sh login
  build:
    on-failure: ABORT
    # The push is not in post_build, which CodeBuild by default runs after a failed build too.
    commands:
      - container/release.sh build
      - container/release.sh test
      - container/release.sh push
