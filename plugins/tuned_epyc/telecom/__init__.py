"""The plan as settings for other programs: the kubelet, OpenShift, DPDK and Open vSwitch."""
