# shellcheck shell=bash
# shellcheck disable=SC2034  # the scripts that read this use them
# The tests of the conformance and fault suites that apply to a gang on NCCL.

CONFORMANCE=(collectives:: uneven:: subgangs:: meshes:: objects:: reductions:: lists:: own_types:: calls_run_in_the_order
    messages_and_collectives)
FAULTS=(deaths:: mismatches:: shrinking:: a_frozen_rank --skip before_any_link --skip seen_to_exit)
