//! The tcp backend as `librallier_plugin_tcp.so`.

rallier_plugin::export!(transport: rallier_tcp::Tcp);
