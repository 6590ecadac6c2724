<?xml version="1.0" encoding="UTF-8"?>
<!-- TorchServe's own settings log about 17 events a request. These keep the workers' output and
     warnings, one line an event, so that no client's text can start a line. -->
<Configuration status="error">
  <Properties>
    <Property name="line">%d{ISO8601} %p %enc{%m%notEmpty{ %ex{20}}}{CRLF}%n</Property>
    <Property name="file">${env:LOG_LOCATION:-logs}/tsvllm.log</Property>
  </Properties>
  <Appenders>
    <Console name="console">
      <PatternLayout pattern="${line}" charset="UTF-8" alwaysWriteExceptions="false"/>
    </Console>
    <RollingFile name="file" fileName="${file}" filePattern="${file}.%i">
      <PatternLayout pattern="${line}" charset="UTF-8" alwaysWriteExceptions="false"/>
      <SizeBasedTriggeringPolicy size="100 MB"/>
      <DefaultRolloverStrategy max="3"/>
    </RollingFile>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info"/>
    <Logger name="tsvllm" level="info"/>
    <Logger name="io.netty" level="error"/>
    <Logger name="org.apache" level="off"/>
    <Root level="warn">
      <AppenderRef ref="console" level="${sys:tsvllm.console:-info}"/>
      <AppenderRef ref="file"/>
    </Root>
  </Loggers>
</Configuration>
