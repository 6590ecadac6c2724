<?xml version="1.0" encoding="UTF-8"?>
<!-- TorchServe's own settings would write log files into the working folder. -->
<Configuration status="error">
  <Appenders>
    <Console name="console"/>
  </Appenders>
  <Loggers>
    <Root level="info">
      <AppenderRef ref="console"/>
    </Root>
  </Loggers>
</Configuration>
