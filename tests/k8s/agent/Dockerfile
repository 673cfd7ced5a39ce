FROM scratch
COPY agent busybox /bin/
ENTRYPOINT ["/bin/agent"]
