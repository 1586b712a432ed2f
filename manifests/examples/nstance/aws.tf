# The template of aws.jsonc, whose comments explain it, as input for Nstance's AWS shard module.
# Put this file and userdata.sh in your root module, replace each FILL_IN, and see docs/templates.md.
#
#   module "shard" {
#     ...
#     templates    = { postgres = local.postgres_template }
#     certificates = { agent = { kind = "client", ttl = 43800 } }
#   }

variable "join_token" {
  description = "A kubeadm bootstrap token that does not expire"
  type        = string
  sensitive   = true
}

locals {
  postgres_template = {
    kind          = "pgs"
    arch          = "arm64"
    instance_type = "r7g.large"
    # The module gives a template no subnet pool: set defaults.subnetPool in the plugin's config.

    # file, not templatefile: the shard renders it.
    userdata = { content = file("${path.module}/userdata.sh") }

    vars = {
      NSTANCE_VERSION    = "FILL_IN"
      REPORT_INTERVAL    = "FILL_IN"
      KUBERNETES_VERSION = "FILL_IN"
      JOIN_ADDRESS       = "FILL_IN"
      JOIN_TOKEN         = var.join_token
      JOIN_CA_HASH       = "FILL_IN"
      POSTGRES_IMAGE     = ""
    }

    # These replace the module's defaults, so the image must be named too.
    args = {
      ImageId = "{{ .Image.debian_13_arm64 }}"
      # The shard's role may pass only the agent's role: module.account.agent_instance_profile_arn.
      IamInstanceProfile = { Arn = "FILL_IN" }
      SecurityGroupIds   = ["FILL_IN"]
      # If the subnets have IPv6:
      # Ipv6AddressCount = 1
      BlockDeviceMappings = [
        { DeviceName = "/dev/xvda", Ebs = { VolumeSize = 30, VolumeType = "gp3", Encrypted = true } },
      ]
      MetadataOptions = { HttpTokens = "required", HttpPutResponseHopLimit = 1 }
      TagSpecifications = [{
        ResourceType = "instance"
        Tags = [
          { Key = "cnpg-namespace", Value = "{{ .Vars.CNPG_NSTANCE_NAMESPACE }}" },
          { Key = "cnpg-cluster", Value = "{{ .Vars.CNPG_NSTANCE_CLUSTER }}" },
        ]
      }]
    }
  }
}
