//! The nccl backend as `librallier_plugin_nccl.so`.

rallier_plugin::export!(collectives: rallier_nccl::Nccl);
