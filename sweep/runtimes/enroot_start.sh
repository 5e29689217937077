# shellcheck shell=bash
# The configuration for `enroot start --conf`. Enroot reads it inside the container's mount namespace.

# Servers share one unpacked image. Each writes to a layer of its own, in memory, that ends with it.
layer=$ENROOT_RUNTIME_PATH/sweep
mkdir -p "$layer/upper" "$layer/work"
root=${ENROOT_ROOTFS// /\\040}
enroot-mount - <<<"overlay $root overlay lowerdir=$root,upperdir=$layer/upper,workdir=$layer/work" ||
    echo "No overlay can be laid on $ENROOT_ROOTFS, so servers share the image's files. An overlay needs Linux 5.11 and a local disk." >&2

environ() {
    # Without a login, nothing sets HOME.
    grep -q '^HOME=' "$ENROOT_ENVIRON" || echo "HOME=$(getent passwd "$EUID" | cut -d: -f6)"
    # Docker's default. Enroot's own leaves CUDA out.
    grep -q '^NVIDIA_DRIVER_CAPABILITIES=' "$ENROOT_ENVIRON" || echo NVIDIA_DRIVER_CAPABILITIES=compute,utility
}

# Takes the place of the image's entry point, and keeps its working directory.
rc() {
    eval "$(grep -s '^cd ' /etc/rc)"
    exec "$@"
}
