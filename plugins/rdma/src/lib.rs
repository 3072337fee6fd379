//! The rdma backend as `librallier_plugin_rdma.so`.

rallier_plugin::export!(transport: rallier_rdma::Rdma);
