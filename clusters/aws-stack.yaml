AWSTemplateFormatVersion: "2010-09-09"
Description: The security group, the bucket and the head's role that gamrl-ray's cluster.yaml needs.

Parameters:
  SshFrom:
    Type: String
    Description: The addresses that may use SSH, such as 203.0.113.7/32
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])'

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: gamrl-ray nodes
      SecurityGroupIngress:
        - { IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: { Ref: SshFrom } }
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: { "Fn::GetAtt": [Nodes, GroupId] }
      SourceSecurityGroupId: { "Fn::GetAtt": [Nodes, GroupId] }
      IpProtocol: "-1"

  # For --mirror. It outlives the stack, since it holds the results.
  Results:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        { BlockPublicAcls: true, BlockPublicPolicy: true, IgnorePublicAcls: true, RestrictPublicBuckets: true }
      LifecycleConfiguration:
        Rules: [{ Status: Enabled, AbortIncompleteMultipartUpload: { DaysAfterInitiation: 1 } }]

  # The head starts and ends this cluster's workers, and uses that bucket. Workers have no role.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:DescribeInstances, ec2:DescribeInstanceTypes, ec2:DescribeImages]
                Resource: "*"
              - Effect: Allow
                Action: ec2:RunInstances
                NotResource: arn:aws:ec2:*:*:instance/*
              - Effect: Allow
                Action: ec2:RunInstances
                Resource: arn:aws:ec2:*:*:instance/*
                Condition: { StringEquals: { aws:RequestTag/ray-cluster-name: gamrl-ray } }
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: { StringEquals: { ec2:CreateAction: RunInstances } }
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: arn:aws:ec2:*:*:instance/*
                Condition: { StringEquals: { aws:ResourceTag/ray-cluster-name: gamrl-ray } }
              # An account's first spot request creates this role.
              - Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: { StringEquals: { iam:AWSServiceName: spot.amazonaws.com } }
        - PolicyName: mirror
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:ListBucket
                Resource: { "Fn::GetAtt": [Results, Arn] }
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource: { "Fn::Join": ["", [{ "Fn::GetAtt": [Results, Arn] }, "/*"]] }
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: gamrl-ray-head
      Roles: [{ Ref: HeadRole }]

Outputs:
  SecurityGroupId:
    Value: { "Fn::GetAtt": [Nodes, GroupId] }
  Bucket:
    Value: { Ref: Results }
