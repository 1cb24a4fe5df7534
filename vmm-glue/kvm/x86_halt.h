/* A vCPU that has halted inside the guest, where KVM does not see it. */
#pragma once

#include "vmm-glue/kvm/vm.h"

/* Whether a guest in @state relies on KVM seeing its vCPUs halt. */
bool halt_exits_needed(const struct vm_state *state);
/* Ends such a halt, if there may be one, and leaves the vCPU's state to be loaded. */
int halt_end(const struct layerfs_vcpu *vcpu, bool has_lapic, struct layerfs_error *err);
