//! The shm backend as `librallier_plugin_shm.so`.

rallier_plugin::export!(transport: rallier_shm::Shm);
