//! The flags that say which cluster, and which of its replica sets, a command is about.

use std::path::PathBuf;

use anyhow::Result;
use tideline_cluster::rules::ReplicaSet;
use tideline_cluster::{Pd, Security, TlsFiles};

#[derive(clap::Args)]
pub struct Cluster {
    /// The cluster's PD; several may be given, separated by commas
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', required = true)]
    pub pd: Vec<String>,
    /// Replicas of one cluster each need a name of their own
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub replica_set: ReplicaSet,
    /// The cluster's certificate authority (PEM), if it uses TLS
    #[arg(long, value_name = "FILE", requires_all = ["cluster_cert", "cluster_key"])]
    cluster_ca: Option<PathBuf>,
    /// Our certificate (PEM), good for both client and server
    #[arg(long, value_name = "FILE", requires = "cluster_ca")]
    cluster_cert: Option<PathBuf>,
    /// Its private key (PEM)
    #[arg(long, value_name = "FILE", requires = "cluster_ca")]
    cluster_key: Option<PathBuf>,
}

impl Cluster {
    pub fn security(&self, allowed_names: Vec<String>) -> Result<Security> {
        match (self.cluster_ca.clone(), self.cluster_cert.clone(), self.cluster_key.clone()) {
            (Some(ca), Some(cert), Some(key)) => {
                Ok(Security::mutual_tls(&TlsFiles { ca, cert, key }, allowed_names)?)
            }
            _ => Ok(Security::default()),
        }
    }

    pub async fn connect(&self) -> Result<Pd> {
        Ok(Pd::connect_with(&self.pd, self.security(Vec::new())?).await?)
    }
}
