//! The variables `RALLIER_RDMA_*`.

use std::io;

pub const DEVICE: &str = "RALLIER_RDMA_DEVICE";
pub const GID_INDEX: &str = "RALLIER_RDMA_GID_INDEX";
pub const PARTITION_KEY: &str = "RALLIER_RDMA_PKEY";

#[derive(Debug, Default, PartialEq)]
pub struct Settings {
    /// Names, each with one port or all. None at all means every device.
    pub devices: Vec<(String, Option<u8>)>,
    pub gid_index: Option<u8>,
    pub partition_key: Option<u16>,
    pub traffic_class: u8,
    pub service_level: u8,
}

fn number<T: TryFrom<u16>>(name: &str, text: &str, most: u16) -> io::Result<T> {
    let number = match text.trim().to_ascii_lowercase().split_once("0x") {
        Some(("", digits)) => u16::from_str_radix(digits, 16),
        _ => text.trim().parse(),
    };
    let number = number.ok().filter(|&number| number <= most);
    number
        .and_then(|number| number.try_into().ok())
        .ok_or_else(|| {
            io::Error::other(format!(
                "{name} has {text:?} where a number from 0 to {most} belongs"
            ))
        })
}

impl Settings {
    pub fn from_env() -> io::Result<Self> {
        Self::read(|name| Some(std::env::var_os(name)?.to_string_lossy().into()))
    }

    pub fn read(variable: impl Fn(&str) -> Option<String>) -> io::Result<Self> {
        let text = |name| variable(name).filter(|value| !value.trim().is_empty());
        let byte = |name, most| text(name).map(|text| number(name, &text, most)).transpose();
        let device = |entry: &str| match entry.split_once(':') {
            Some((name, port)) => Ok((name.trim().into(), Some(number(DEVICE, port, 255)?))),
            None => Ok((entry.trim().into(), None)),
        };
        let list = text(DEVICE).unwrap_or_default();
        let entries = list.split(',').filter(|entry| !entry.trim().is_empty());
        let key = text(PARTITION_KEY).map(|text| number(PARTITION_KEY, &text, u16::MAX));
        Ok(Self {
            devices: entries.map(device).collect::<io::Result<_>>()?,
            gid_index: byte(GID_INDEX, 255)?,
            partition_key: key.transpose()?,
            traffic_class: byte("RALLIER_RDMA_TRAFFIC_CLASS", 255)?.unwrap_or(0),
            service_level: byte("RALLIER_RDMA_SERVICE_LEVEL", 15)?.unwrap_or(0),
        })
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        let names = |(name, number): &(String, Option<u8>)| {
            name.eq_ignore_ascii_case(device) && number.is_none_or(|number| number == port)
        };
        self.devices.is_empty() || self.devices.iter().any(names)
    }

    /// The list of devices, as it is written.
    pub fn device_list(&self) -> String {
        let entry = |(name, port): &(String, Option<u8>)| {
            port.map_or_else(|| name.clone(), |port| format!("{name}:{port}"))
        };
        Vec::from_iter(self.devices.iter().map(entry)).join(",")
    }
}
